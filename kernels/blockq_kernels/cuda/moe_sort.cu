// Sort the routes by expert, and cut each expert's into groups of at most kTokens. One block.
//
// The order within an expert varies from call to call. The results do not: a route's sums are the
// same in whichever column of whichever group it lands.

#include "routing.cuh"

constexpr u32 kAllLanes = 0xffffffff;

// The sum of `value` over the lanes before this one, and over all of them in `total`.
__device__ inline int sum_before(int value, int& total) {
  int through = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, through, distance);
    if (threadIdx.x % 32 >= distance) through += earlier;
  }
  const int before = total + through - value;
  total += __shfl_sync(kAllLanes, through, 31);
  return before;
}

extern "C" __global__ void __launch_bounds__(kThreads)
    moe_sort(const int* ids, const int* expert_map, i64 id_count, i64 experts, i64 routes,
             int* order, Group* groups, i64 most_groups) {
  extern __shared__ int shared[];
  int *counts = shared, *starts = counts + experts, *first_groups = starts + experts;
  int& used_groups = first_groups[experts];
  const Routing routing{ids, expert_map, id_count, experts};

  for (int expert = threadIdx.x; expert < experts; expert += kThreads) counts[expert] = 0;
  __syncthreads();
  wait_for_predecessor();
  for (int route = threadIdx.x; route < routes; route += kThreads) {
    if (const int expert = routing.expert_of(route); expert != kNoExpert)
      atomicAdd(counts + expert, 1);
  }
  __syncthreads();

  if (threadIdx.x < 32) {
    int routes_so_far = 0, groups_so_far = 0;
    for (int expert = threadIdx.x; expert - int(threadIdx.x) < experts; expert += 32) {
      const int count = expert < experts ? counts[expert] : 0;
      const int start = sum_before(count, routes_so_far);
      const int first_group = sum_before(ceil_div(count, kTokens), groups_so_far);
      if (expert < experts) starts[expert] = start, first_groups[expert] = first_group;
    }
    if (threadIdx.x == 0) used_groups = groups_so_far;
  }
  __syncthreads();

  for (int expert = threadIdx.x; expert < experts; expert += kThreads) {
    Group* group = groups + first_groups[expert];
    for (int done = 0; done < counts[expert]; done += kTokens) {
      *group++ = {expert, starts[expert] + done, min(kTokens, counts[expert] - done)};
    }
  }
  for (int group = used_groups + threadIdx.x; group < most_groups; group += kThreads) {
    groups[group] = {kNoExpert, 0, 0};
  }
  __syncthreads();

  for (int route = threadIdx.x; route < routes; route += kThreads) {
    if (const int expert = routing.expert_of(route); expert != kNoExpert) {
      order[atomicAdd(starts + expert, 1)] = route;
    }
  }
}

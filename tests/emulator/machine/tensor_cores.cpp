// `ldmatrix`, `stmatrix`, `mma` and `wgmma`.
//
// Counted in 4-byte words, fragments are alike for 16-bit floats (K = 16) and 8-bit integers
// (K = 32), as CUTLASS's `MMA_Traits` also have them. Lane 4g + t holds in its register i
//
//     A   row g + 8 (i % 2),   word t + 4 (i / 2)
//     B   column g,            word t + 4 i
//     C   row g + 8 (i / 2),   column 2t + i % 2, and again for each further eight columns
//
// A warp's 16 rows of a `wgmma` are laid out as those of an `mma`.

#include "machine.h"

namespace emulator {
namespace {

struct Fragments {
  void* acc;
  const u32* a;
  u32 b[2];
  u64 descriptor;
};

using Values = std::array<double, 32>;  // in which every product is exact

Values values_of(Type type, const OperandRow& row) {
  Values values{};
  for (int k = 0; k < (type == Type::kS8 ? 32 : 16); ++k) {
    values[k] = type == Type::kS8 ? static_cast<signed char>(row[k / 4] >> k % 4 * 8)
                                  : widen(type, row[k / 2] >> k % 2 * 16);
  }
  return values;
}

template <typename FragmentsOf>
Product product_of(Type type, FragmentsOf of) {
  Product product{type};
  for (int lane = 0; lane < kLanes; ++lane) {
    product.acc[lane] = of(lane).acc;
    for (int i = 0; i < 4; ++i) product.a[lane / 4 + i % 2 * 8][lane % 4 + i / 2 * 4] = of(lane).a[i];
  }
  return product;
}

void accumulate(const Product& product) {
  std::array<Values, 16> a;
  for (int row = 0; row < 16; ++row) a[row] = values_of(product.type, product.a[row]);
  const int depth = product.type == Type::kS8 ? 32 : 16;
  for (u32 column = 0; column < product.b.size(); ++column) {
    const Values b = values_of(product.type, product.b[column]);
    for (int row = 0; row < 16; ++row) {
      double sum = 0;
      for (int k = 0; k < depth; ++k) sum += a[row][k] * b[k];
      void* acc = product.acc[row % 8 * 4 + column % 8 / 2];
      const int index = column / 8 * 4 + row / 8 * 2 + column % 2;
      if (product.type == Type::kS8) {
        static_cast<u32*>(acc)[index] += int(sum);  // which wraps, as without `.satfinite`
      } else {
        static_cast<float*>(acc)[index] += sum;
      }
    }
  }
}

// The `n` rows of a K-major operand. A descriptor's addresses and offsets count 16 bytes:
//
//     bits   62-63     49-51         32-45             16-29              0-13
//            swizzle   base offset   to the next 8 n   to the next 16 k   start
std::vector<OperandRow> read_operand(u64 descriptor, int n) {
  const auto field = [&](int bit) { return u32(descriptor >> bit & 0x3fff) * 16; };
  if (descriptor >> 49 & 7) fail("the emulator has no base offset in a matrix descriptor");
  const u32 pitch = std::array{16, 128, 64, 32}[descriptor >> 62];
  const u32 to_second_half = pitch == 16 ? field(16) : 16;  // a swizzled row is in one piece
  std::vector<OperandRow> rows(n);
  for (int row = 0; row < n; ++row) {
    for (int half = 0; half < 2; ++half) {
      const u32 at = field(0) + row / 8 * field(32) + row % 8 * pitch + half * to_second_half;
      std::memcpy(&rows[row][half * 4], checked_shared("wgmma", swizzled(at, pitch), 16, 16), 16);
    }
  }
  return rows;
}

}  // namespace

void load_matrices(u32 (&registers)[4], u32 row_address) {
  struct {
    u32* registers;
    const char* row;
  } own{registers, checked_shared("ldmatrix", row_address, 16, 16)};
  converge("ldmatrix", own, [](auto of) {
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int i = 0; i < 4; ++i) {
        std::memcpy(of(lane).registers + i, of(8 * i + lane / 4).row + lane % 4 * 4, 4);
      }
    }
  });
}

void store_matrices_transposed(u32 column_address, const u32 (&registers)[4]) {
  struct {
    const u32* registers;
    char* column;
  } own{registers, checked_shared("stmatrix", column_address, 16, 16)};
  converge("stmatrix", own, [](auto of) {
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int i = 0; i < 8; ++i) {
        const u16 element = of(lane).registers[i / 2] >> i % 2 * 16;
        std::memcpy(of(i / 2 * 8 + lane % 4 * 2 + i % 2).column + lane / 4 * 2, &element, 2);
      }
    }
  });
}

void mma(Type type, void* acc, const u32 (&a)[4], u32 b_low, u32 b_high) {
  Fragments own{acc, a, {b_low, b_high}};
  converge("mma", own, [&](auto of) {
    Product product = product_of(type, of);
    product.b.resize(8);
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int i = 0; i < 2; ++i) product.b[lane / 4][lane % 4 + 4 * i] = of(lane).b[i];
    }
    accumulate(product);
  });
}

// The accumulators change only at the wait, and until then B must not.
void wgmma(Type type, void* acc, int n, const u32 (&a)[4], u64 descriptor) {
  Fragments own{acc, a, {}, descriptor};
  converge("wgmma", own, [&](auto of) {
    for (int lane = 0; lane < kLanes; ++lane) {
      if (of(lane).descriptor != descriptor) fail("lanes disagree on a wgmma's descriptor");
    }
    Product& product = warp->wgmmas.emplace_back(product_of(type, of));
    product.b = read_operand(descriptor, n);
    product.descriptor = descriptor;
    product.group = warp->committed_groups;
  });
}

void commit_wgmma() {
  converge("wgmma.commit_group", *warp, [](auto) { ++warp->committed_groups; });
}

void wait_for_wgmma(int groups_left_in_flight) {
  converge("wgmma.wait_group", *warp, [&](auto) {
    auto& queue = warp->wgmmas;
    auto next = queue.begin();
    for (; next != queue.end() && next->group + groups_left_in_flight < warp->committed_groups;
         ++next) {
      if (read_operand(next->descriptor, next->b.size()) != next->b) {
        fail("shared memory changed under a wgmma in flight");
      }
      accumulate(*next);
    }
    queue.erase(queue.begin(), next);
  });
}

}  // namespace emulator

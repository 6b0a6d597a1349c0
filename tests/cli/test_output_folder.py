"""However `blockq quantize` ends, the source is unharmed and the output is whole or as it was."""

import errno
import os
import resource
import shutil
import signal

import pytest

from support.folders import VERSION_1, contents, write_files
from support.tiny_models import edit_config
from vllm_blockq.checkpoint.formats import open_checkpoint
from vllm_blockq.checkpoint.writer import Writer
from vllm_blockq.convert.driver import quantize_checkpoint
from vllm_blockq.convert.output.publishing import PARTIAL
from vllm_blockq.convert.output.staging import staged

WRITTEN = {"README.md", "config.json", "generation_config.json", "model.safetensors"}


@pytest.mark.parametrize("place", [".", "inside", "..", "../..", "../../link", "../../link/inside"])
def test_the_source_is_never_the_output(refusal, source, tmp_path, place):
    (tmp_path / "link").symlink_to(source)
    assert "the source" in refusal("quantize", source, source / place, "--overwrite")


def test_a_source_of_links_is_not_harmed_either(refusal, source, tmp_path):
    links = shutil.copytree(source, tmp_path / "links", copy_function=os.symlink)
    assert "the source" in refusal("quantize", links, source, "--overwrite")


def test_a_file_that_the_source_links_to_is_not_replaced(blockq, refusal, source, out):
    write_files(source, ["1_Pooling/config.json"])
    blockq("quantize", source, out)
    (source / "1_Pooling/config.json").unlink()
    (source / "1_Pooling/config.json").symlink_to(out / "1_Pooling/config.json")
    assert "the source" in refusal("quantize", source, out, "--overwrite")


def test_a_broken_link_is_no_output(refusal, source, tmp_path):
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    (tmp_path / "link").symlink_to("unmounted")
    assert "symbolic links" in refusal("quantize", source, tmp_path / "loop")
    assert "link to unmounted, which does not" in refusal("quantize", source, tmp_path / "link/out")


def test_an_empty_string_is_no_folder(refusal, source, out, monkeypatch):
    monkeypatch.chdir(shutil.copytree(VERSION_1 / "dense", out))
    assert "OUT_DIR is an empty string" in refusal("quantize", source, "", "--overwrite")
    assert "MODEL is an empty string" in refusal("quantize", "", out.with_name("other"))


def test_content_is_replaced_only_on_request(blockq, refusal, source, out):
    shutil.copytree(VERSION_1 / "moe", out)
    (out / "chat_template.jinja").write_text("of another model")
    (out / "notes.txt").write_text("mine")
    assert "not empty" in refusal("quantize", source, out)
    assert "is a file" in refusal("quantize", source, out / "notes.txt", "--overwrite")
    blockq("quantize", source, out, "--overwrite")
    names = {*WRITTEN, "notes.txt"}
    assert set(os.listdir(out)) == names
    assert open_checkpoint(out).manifest.tied_table


@pytest.fixture(params=["new", "overwritten"])
def arguments(request, source, out):
    if request.param == "overwritten":
        shutil.copytree(VERSION_1 / "dense", out)
    return "quantize", source, out, "--overwrite"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupt_leaves_things_as_they_were(refusal, arguments, monkeypatch, request, number):
    previous = signal.signal(
        number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
    )
    request.addfinalizer(lambda: signal.signal(number, previous))  # a job may ignore it
    monkeypatch.setattr(
        "vllm_blockq.checkpoint.writer.write_json", lambda *_: signal.raise_signal(number)
    )
    assert refusal(*arguments, status=130) == "blockq: Interrupted."


@pytest.mark.parametrize("spelling", [".", "../../link", "absent/.."])
def test_the_folder_itself_stays_as_a_mount_point_must(blockq, arguments, monkeypatch, spelling):
    _, source, out, _ = arguments
    out.mkdir(parents=True, exist_ok=True)
    (out / "../../link").symlink_to(out)
    monkeypatch.chdir(out)
    before = out.stat().st_ino, out.parent.stat().st_mtime_ns
    blockq("quantize", source, spelling, "--overwrite")
    assert (out.stat().st_ino, out.parent.stat().st_mtime_ns) == before
    assert (out / "../../link").is_symlink()
    assert open_checkpoint(".").manifest.version == 2


USERS_FILES = ["notes.txt", "serve.py", "word2vec.model", "activations.safetensors"]
USERS_FILES += ["adapter_model.safetensors", "runs/model.safetensors", "1_Pooling/mine.txt"]


@pytest.mark.parametrize("version", [1, 2])
def test_only_the_checkpoints_own_files_are_replaced(blockq, source, out, version):
    expected = out.with_name("expected")
    blockq("quantize", source, expected)
    if version == 1:
        shutil.copytree(VERSION_1 / "moe", out)
        write_files(out, ["tokenizer.model", "additional_chat_templates/tools.jinja"])
    else:
        richer = shutil.copytree(source, source.with_name("richer"))
        write_files(richer, ["README.md", "1_Pooling/config.json", "2_Dense/deep/weights.bin"])
        blockq("quantize", richer, out, "--bits", 8)
    for folder in (out, expected):
        write_files(folder, USERS_FILES)
    blockq("quantize", source, out, "--overwrite")
    assert contents(out) == contents(expected)


def test_version_1_gives_up_a_script_only_for_its_like(blockq, refusal, source, out):
    shutil.copytree(VERSION_1 / "dense", out)
    write_files(source, ["modeling.py", "LICENSE"])
    (out / "modeling.py").write_text("edited")
    (out / "LICENSE").write_text("of the old model")
    assert "modeling.py is in the way" in refusal("quantize", source, out, "--overwrite")
    write_files(out, ["modeling.py"])
    blockq("quantize", source, out, "--overwrite")
    assert (out / "LICENSE").read_text() == (source / "LICENSE").read_text()


@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "model.safetensors",
        "model-00001-of-00009.safetensors",
        "pytorch_model.bin",
        "consolidated.safetensors",
        "adapter_model.safetensors",
        "llama.gguf",
    ],
)
def test_another_model_is_never_replaced(refusal, source, out, name):
    write_files(out, [name])
    line = refusal("quantize", source, out, "--overwrite")
    assert name in line
    assert "replaces only a blockq checkpoint" in line
    assert "--overwrite" not in refusal("quantize", source, out)


@pytest.mark.parametrize(
    "name", ["README.md", "README.md/inside", "1_Pooling", "model-00001-of-00003.safetensors"]
)
def test_a_users_file_in_the_way_is_refused_before_the_work(
    refusal, source, out, monkeypatch, name
):
    shutil.copytree(VERSION_1 / "moe", out)
    (out / name).parent.mkdir(exist_ok=True)
    (out / name).write_text("mine")
    write_files(source, ["README.md", "1_Pooling/config.json"])
    monkeypatch.delattr(Writer, "add_float")
    line = refusal("quantize", source, out, "--overwrite")
    assert f"{out / name.removesuffix('/inside')} is in the way" in line


def test_a_file_that_comes_during_the_work_is_safe_too(source, out):
    def come_late(done, total):
        (out / "generation_config.json").write_text("mine")

    with pytest.raises(ValueError, match=r"generation_config\.json is in the way"):
        quantize_checkpoint(source, out, on_progress=come_late)
    assert os.listdir(out) == ["generation_config.json"]


def test_nothing_outside_the_folder_is_replaced(blockq, refusal, source, out, tmp_path):
    blockq("quantize", source, out)
    write_files(tmp_path, ["data/precious"])
    (out / "linked").symlink_to(tmp_path / "data")
    edit_config(out, lambda c: c["quantization_config"]["files"].append("linked/precious"))
    blockq("quantize", source, out, "--overwrite")
    assert (out / "linked/precious").exists()
    edit_config(out, lambda c: c["quantization_config"]["files"].append("../../data/precious"))
    assert "cannot tell which files" in refusal("quantize", source, out, "--overwrite")


def test_a_damaged_checkpoint_can_be_replaced(blockq, source, out):
    shutil.copytree(VERSION_1 / "moe", out)
    os.truncate(out / "model-00001-of-00002.safetensors", 9)
    (out / "model-00002-of-00002.safetensors").unlink()
    blockq("quantize", source, out, "--overwrite")
    assert set(os.listdir(out)) == WRITTEN


def test_a_disk_without_links_takes_a_first_checkpoint_only(
    blockq, refusal, source, out, monkeypatch
):
    def unsupported(*_, **__):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", unsupported)
    monkeypatch.setattr(os, "symlink", unsupported)
    blockq("quantize", source, out)
    assert "takes hard and symbolic links" in refusal("quantize", source, out, "--overwrite")


def test_a_full_disk_leaves_things_as_they_were(refusal, arguments):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        line = refusal(*arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "could not be written" in line


def test_what_a_killed_run_left_is_no_checkpoint_and_no_obstacle(blockq, refusal, source, out):
    shutil.copytree(VERSION_1 / "moe", out / PARTIAL / "new")
    assert "has no config.json" in refusal("inspect", out)
    blockq("quantize", source, out)
    assert set(os.listdir(out)) == WRITTEN


def test_what_the_writer_of_version_1_had_moved_aside_is_never_deleted(refusal, source, out):
    shutil.copytree(VERSION_1 / "dense", out / PARTIAL / "new")
    write_files(out / PARTIAL / "old", ["0", "1"])
    assert "may be the only copy" in refusal("quantize", source, out, "--overwrite")


def test_two_runs_cannot_share_a_folder(refusal, source, out):
    with staged(out, False, furnish=lambda new: None) as new:
        assert "Another blockq is writing" in refusal("quantize", source, out)
        shutil.copytree(VERSION_1 / "dense", new, dirs_exist_ok=True)
    assert contents(out) == contents(VERSION_1 / "dense")

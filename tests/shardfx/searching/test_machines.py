import socket
from dataclasses import replace
from unittest import mock

import pytest
import torch.distributed as dist

import shardfx
from shardfx.cli import main
from tests.support import ranks, scripts


def measure_as_hosts(names):
    with mock.patch.object(socket, "gethostname", lambda: names[dist.get_rank()]):
        return shardfx.measure_hardware("cpu")


@pytest.mark.parametrize(
    ("hosts", "measured", "kept"), [("aa", "link", "network"), ("ab", "network", "link")]
)
@pytest.mark.slow
def test_all_ranks_get_the_same_figures_of_the_links_that_the_job_has(hosts, measured, kept):
    first, second = ranks.run(2, measure_as_hosts, hosts)
    named = shardfx.Hardware.named("cpu")
    assert first == second and first.ranks_per_host == hosts.count("a")
    assert getattr(first, f"{kept}_gb_per_s") == getattr(named, f"{kept}_gb_per_s")
    assert getattr(first, f"{measured}_gb_per_s") != getattr(named, f"{measured}_gb_per_s")
    assert first.latency_us != named.latency_us and first.network_latency_us == 0


def refuse_as_hosts(names):
    with pytest.raises(shardfx.RunError, match="equally many ranks"):
        measure_as_hosts(names)


def test_hosts_with_different_numbers_of_ranks_are_refused():
    ranks.run(3, refuse_as_hosts, "aab")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_gives_its_figures_back(tmp_path, encoding):
    hardware = replace(shardfx.Hardware.named("a100"), tflops=12.5)
    (tmp_path / "ours.json").write_text(hardware.to_json(), encoding)
    assert shardfx.Hardware.read(tmp_path / "ours.json") == hardware


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"tflop": 1}', "tflop"),
        ('{"tflops": -1}', "positive"),
        ('{"tflops": "1"}', "tflops"),
        ("{", "line 1"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, capsys, text, cause):
    (tmp_path / "ours.json").write_text(text)
    with pytest.raises(SystemExit):
        main(["plan", "hf:none", "mesh dp=2", "--hardware", str(tmp_path / "ours.json")])
    said = capsys.readouterr().err.splitlines()[-1]
    assert "ours.json" in said and cause in said


@pytest.mark.slow
def test_the_command_prints_and_writes_once(tmp_path):
    launcher = [*scripts.TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    printed = scripts.run_command(*launcher, "-m", "shardfx", "measure", "-o", tmp_path / "ours.json")
    assert printed.count((tmp_path / "ours.json").read_text()) == 1
    assert shardfx.Hardware.read(tmp_path / "ours.json").ranks_per_host == 2

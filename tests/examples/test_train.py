"""The training script: with each family's spec, after a crash, and on two hosts."""

import shlex
import subprocess

import pytest

from tests.support import ranks
from tests.support.scripts import EXAMPLES, TORCHRUN, losses, run_command, run_example

FAMILIES = sorted(spec.stem for spec in EXAMPLES.glob("*.shard"))


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.weekly_except("llama", "mixtral", "resnet", "lora")
def test_each_family_learns_under_its_spec(family):
    first, second = ranks.run(2, run_example, "train.py", family, "--steps", 4)
    assert len(losses(first)) == 4 and losses(first)[-1] < losses(first)[0] and second == ""


@pytest.fixture(scope="module")
def unbroken():
    return losses(ranks.run(2, run_example, "train.py", "gpt2", "--steps", 6)[0])


# Runs the script that it is given. On the first attempt, rank 1 dies in its second save.
CRASHING = """
import os, runpy, signal, sys
import shardfx

save = shardfx.save

def dying(*args, extra):
    if (os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["RANK"], extra["step"]) == ("0", "1", 4):
        os.kill(os.getpid(), signal.SIGKILL)
    save(*args, extra=extra)

shardfx.save = dying
del sys.argv[0]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.slow
def test_torchrun_restarts_a_crashed_run_and_it_resumes_by_itself(unbroken, tmp_path):
    (tmp_path / "crashing.py").write_text(CRASHING)
    launch = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--max-restarts=1"]
    train = [EXAMPLES / "train.py", "gpt2", "--steps=6", "--save-every=2", "--checkpoint=saved"]
    output = run_command(*TORCHRUN, *launch, "crashing.py", *train, cwd=tmp_path)
    before, after = output.split("Resuming after step 2.")
    assert (losses(before), losses(after)) == (unbroken[:4], unbroken[2:])


# This shell is one host, in a network of its own. It makes a second, and a cable between them.
TWO_HOSTS = """
set -e
unshare --net sleep infinity & other=$!
while [ "$(readlink /proc/$other/ns/net)" = "$(readlink /proc/self/ns/net)" ]; do sleep 0.05; done
there="nsenter --target $other --net"
ip link add cable type veth peer name cable netns $other
plug() { echo "ip link set lo up && ip address add $1/24 dev cable && ip link set cable up"; }
sh -c "$(plug 10.0.0.1)"
$there sh -c "$(plug 10.0.0.2)"
"""
# Ending the first process of a PID namespace ends all the others.
ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "--pid",
    "--fork",
    "--mount-proc",
    "--kill-child",
    "sh",
    "-c",
]


@pytest.mark.slow
def test_two_hosts_train_and_save_as_one_does(unbroken, tmp_path):
    try:
        subprocess.run([*ISOLATED, TWO_HOSTS], check=True, capture_output=True, timeout=30)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"this machine allows no network namespaces: {error}")

    def host(number):
        launch = ["--nnodes=2", "--nproc-per-node=1", "--rdzv-backend=c10d", "--rdzv-endpoint=10.0.0.1:29500"]
        launch += [f"--local-addr=10.0.0.{number}", f"--rdzv-conf=is_host={number == 1}"]
        train = [str(EXAMPLES / "train.py"), "gpt2", "--steps=3", f"--checkpoint={tmp_path / 'saved'}"]
        return shlex.join(["timeout", "200", *TORCHRUN, *launch, *train])

    script = f"{TWO_HOSTS}\n$there {host(2)} & second=$!\n{host(1)}\nwait $second"
    assert losses(run_command(*ISOLATED, script, GLOO_SOCKET_IFNAME="cable")) == unbroken[:3]
    output = ranks.run(4, run_example, "train.py", "gpt2", "--steps=6", "--checkpoint", tmp_path / "saved")[0]
    assert losses(output) == pytest.approx(unbroken[3:], abs=2e-4)

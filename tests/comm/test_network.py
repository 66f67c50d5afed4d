"""Where ranks listen, on hosts that the tests make: network namespaces with one link between them."""

import os
import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.thorough

ISOLATED = ["unshare", "--map-root-user", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
FIRST_HOST = """
set -e
ip link set lo up
ip link add first type veth peer name second
ip address add 10.77.0.1/24 dev first
ip link set first up
"""

TWO_NODES = """
hostname localhost
export WORLD_SIZE=2 LOCAL_WORLD_SIZE=1 MASTER_PORT=29500
unshare --net sh -ec '
    until ip link show second > /dev/null 2>&1; do sleep 0.05; done
    ip link set lo up; ip address add 10.77.0.2/24 dev second; ip link set second up
    RANK=1 MASTER_ADDR=10.77.0.1 "$PYTHON" -c "$PROGRAM"' &
until [ "$(readlink /proc/$!/ns/net)" != "$(readlink /proc/self/ns/net)" ]; do sleep 0.05; done
ip link set second netns $!
ip route add default dev first
RANK=0 MASTER_ADDR=$STORE_ON_ITS_NODE "$PYTHON" -c "$PROGRAM"
wait $!
"""

ADD_RANKS = """
from gradloom import Layout
from gradloom.comm.mesh import Mesh

mesh = Mesh(Layout(), device="cpu", timeout=20)
print("sum", mesh.host.combine(mesh.rank + 1, int.__add__, "ranks"))
"""

LOCAL_RANKS = """
import os
from pathlib import Path

import torch.distributed as dist

from gradloom import Layout
from gradloom.comm.mesh import Mesh
from gradloom.testing import RankPool
from gradloom.launch.rendezvous import World, process_group


def listening():
    mesh = Mesh(Layout(), device="cpu")
    tables = [line.split() for name in ("tcp", "tcp6") for line in Path("/proc/net", name).read_text().splitlines()]
    mesh.host.barrier("all have looked")
    return {fields[1].partition(":")[0] for fields in tables if fields[3] == "0A"}, os.environ["NCCL_SOCKET_IFNAME"]


if __name__ == "__main__":
    with RankPool() as pool:
        print(*pool.run(2, listening))
    with process_group(World(size=1, device="cpu", timeout=20), dist.HashStore(), 0, 0):
        print(listening())
"""


@pytest.fixture
def on_own_hosts():
    def run(script, **variables):
        inherited = {name: value for name, value in os.environ.items() if not name.endswith("_SOCKET_IFNAME")}
        variables = inherited | {"PYTHON": sys.executable} | variables
        command = [*ISOLATED, "sh", "-c", FIRST_HOST + script]
        return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=240)

    if not all(map(shutil.which, ("unshare", "ip"))) or run("").returncode:
        pytest.skip("needs Linux's network namespaces, and iproute2")
    return run


# The second is loopback, as is a node's own name in Debian's /etc/hosts.
@pytest.mark.parametrize("store", ["10.77.0.1", "127.0.1.1"])
def test_nodes_whose_names_resolve_to_loopback_find_each_other(on_own_hosts, store):
    done = on_own_hosts(TWO_NODES, PROGRAM=ADD_RANKS, STORE_ON_ITS_NODE=store)
    assert done.returncode == 0 and done.stdout.count("sum 3") == 2, done.stderr[-3000:]


def test_local_ranks_listen_only_on_loopback_whatever_the_hosts_name(on_own_hosts, tmp_path):
    (tmp_path / "program.py").write_text(LOCAL_RANKS)
    script = 'hostname "$NAME"; "$PYTHON" "$PROGRAM"'
    done = on_own_hosts(script, NAME="10.77.0.1", PROGRAM=str(tmp_path / "program.py"))
    assert done.stdout.count("({'0100007F'}, 'lo')") == 3, done.stdout + done.stderr[-3000:]

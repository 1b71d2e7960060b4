"""Three nodes in network namespaces, and a link that is cut with no word to anyone.

This needs root and iproute2, and is skipped without them unless TEST_NAMESPACES is set. The namespaces
have no link to any other network.
"""

import json
import os
import secrets
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

TIMEOUT = 4
ROLL_CALL = 2
"""After the timeout, the ranks take up to this long to find out who is missing."""


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


def address(rank):
    return f"192.0.2.{rank + 1}"


@pytest.fixture
def network():
    """The namespace of a switch, and those of three nodes that are plugged into it."""
    switch, *nodes = names = [f"shardkeep-{secrets.token_hex(4)}-{name}" for name in ("switch", *"abc")]
    with ExitStack() as stack:
        try:
            for name in names:
                ip("netns", "add", name)
                stack.callback(ip, "netns", "delete", name)
        except (OSError, subprocess.CalledProcessError):
            if os.environ.get("TEST_NAMESPACES"):
                raise
            pytest.skip("Network namespaces need root and iproute2.")
        ip("-n", switch, "link", "add", "hub", "up", "type", "bridge")
        for rank, node in enumerate(nodes):
            ip("-n", switch, "link", "add", f"port{rank}", "type", "veth", "peer", "eth0", "netns", node)
            ip("-n", switch, "link", "set", f"port{rank}", "master", "hub", "up")
            ip("-n", node, "address", "add", f"{address(rank)}/24", "dev", "eth0")
            ip("-n", node, "link", "set", "eth0", "up")
            ip("-n", node, "link", "set", "lo", "up")
        yield switch, nodes


def test_a_cut_link_fails_the_save_in_time_and_the_earlier_step_restores(network, tmp_path):
    switch, nodes = network
    here = Path(__file__).parent
    with ExitStack() as stack:
        processes = []
        for rank, node in enumerate(nodes):
            variables = {"RANK": str(rank), "GLOO_SOCKET_IFNAME": "eth0", "PYTHONPATH": str(here.parents[2])}
            program = [sys.executable, "-P", here / "namespace_node.py", address(0), tmp_path, str(TIMEOUT)]
            process = subprocess.Popen(
                ["ip", "netns", "exec", node, *program],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | variables | {"OMP_NUM_THREADS": "1"},
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        *others, victim = processes

        assert json.loads(victim.stdout.readline()) == {"event": "midway"}
        ip("-n", switch, "link", "set", "port2", "down")
        cut_at = time.monotonic()
        victim.stdin.close()

        for process in others:
            failure, recovery = map(json.loads, process.communicate(timeout=90)[0].splitlines())
            assert failure["kind"] == "CoordinationError" and "rank 2" in failure["message"]
            # The last progress may come a little after the cut: the other two finish what they can.
            assert failure["at"] - cut_at < TIMEOUT + ROLL_CALL + 3
            assert recovery == {"event": "restored", "step": 1}
            assert process.returncode == 0
    assert not [*tmp_path.glob("[ab]/run/step-2/*")]

"""Plants faults in networks, and checks that the verdict names them and nothing else.

python benchmarks/verdicts.py [emulated] [simulated] [--networks 20] [--out DIR]

`emulated` runs `hetps bench links` on 4 to 8 test hosts, needs root, and takes five minutes.
`simulated` has 256 hosts of 100 Gbit/s in racks of 16.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from networks import Network
from tables import heading, row

from hetps._bench import results
from hetps._bench.findings import suspect_ranks

TESTHOSTS = Path(__file__).resolve().parent.parent / "tools/testhosts"
FAULTS = ("none", "one slow host", "one slow direction", "half of the hosts", "a host at 40%")
MBIT = 400


def planted(fault, hosts, draw):
    """For each slow host, the shares of its rate out and in that are left."""
    slow = draw.sample(range(hosts), {"none": 0, "half of the hosts": hosts // 2}.get(fault, 1))
    shares = {"one slow direction": draw.choice([(0.1, 1), (1, 0.1)]), "a host at 40%": (0.4, 0.4)}
    return dict.fromkeys(slow, shares.get(fault, (0.1, 0.1)))


def emulated(networks, out):
    heading("seed", "hosts", "fault", "planted", "named", "doubts")
    for seed in range(networks):
        draw, fault, path = random.Random(seed), FAULTS[seed % len(FAULTS)], out / f"{seed}.json"
        slow = planted(fault, hosts := draw.randint(4, 8), draw)
        rates = ("/".join(f"{MBIT * n:.0f}mbit" for n in slow.get(h, (1, 1))) for h in range(hosts))
        bench = [sys.executable, "-m", "hetps", "bench", "links", f"--json={path}"]
        command = [TESTHOSTS, f"-H{hosts}", f"-r{','.join(rates)}", "--", *bench]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        findings = json.loads(path.read_text())["findings"]
        named = sorted({rank for n in findings if n["kind"] == "fault" for rank in n["ranks"]})
        row(seed, hosts, fault, sorted(slow), named, sum(n["kind"] == "doubt" for n in findings))
        yield named == sorted(slow)


def simulated(out, hosts=256):
    heading("fault", "hosts to blame", "named", "the same", "simulated seconds")
    for seed, fault in enumerate((*FAULTS, "a thin uplink")):
        network, slow = Network(hosts, seed=seed), planted(fault, hosts, random.Random(seed))
        if fault == "a thin uplink":  # Twice what one host can send.
            network.capacity["up", 5] = network.capacity["down", 5] = 2 * network.RATE
            slow = dict.fromkeys(range(80, 96), (1, 1))
        for host, shares in slow.items():
            for way, share in zip(("out", "in"), shares, strict=True):
                network.capacity[way, host] *= share
        results.write(out / f"simulated-{seed}.json", survey := network.survey())
        named = suspect_ranks(survey.findings)
        row(fault, len(slow), len(named), named == sorted(slow), f"{network.seconds:.0f}")
        yield named == sorted(slow)


parser = argparse.ArgumentParser()
parser.add_argument("parts", nargs="*", default=["emulated", "simulated"])
parser.add_argument("--networks", type=int, default=20)
parser.add_argument("--out", type=Path)
args = parser.parse_args()
with tempfile.TemporaryDirectory() as scratch:
    (out := args.out or Path(scratch)).mkdir(parents=True, exist_ok=True)
    parts = {"emulated": emulated(args.networks, out), "simulated": simulated(out)}
    right = [each for name in args.parts for each in parts[name]]
print(f"\n{sum(right)} of {len(right)} verdicts are right")
sys.exit(not all(right))

"""How often each 95% interval covers the truth: python -m benchmarks.intervals [SIMULATIONS]

Each simulation draws a validation set from a made-up model. The truth is that model's score on a
very large set.
"""

import sys

from launcher.compat.startup import start_tensorflow

if __name__ == "__main__":
    start_tensorflow()
    from tests.harness.simulations import boxes, coverage, errors, labels, losses, masks

    simulations = int(sys.argv[1]) if sys.argv[1:] else 1000
    cases = [(errors, "top1_error", 10**6), (losses, "loss", 10**6), (masks, "miou", 50_000)]
    for simulate, name, many in [*cases, (labels, "map", 10**6), (boxes, "map", 10_000)]:
        counts = (12, 100) if simulate is boxes else (12, 100, 500)
        shares = (f"{n}: {coverage(simulate, name, n, simulations, many):.1%}" for n in counts)
        print(f"{simulate.__name__}, {name}:", "; ".join(shares), flush=True)

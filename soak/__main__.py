import argparse
import signal
import sys

from soak.machine import STORES
from soak.run import STUCK_AFTER, soak


def main():
    parser = argparse.ArgumentParser("python -m soak", description="Engines under faults, and an audit.")
    parser.add_argument("--store", choices=STORES, required=True)
    parser.add_argument("--faults", type=int, default=1000, help="the number of kills and stops")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--patience", type=float, default=STUCK_AFTER, help="seconds without progress")
    arguments = parser.parse_args()
    if arguments.faults < 4:
        parser.error("--faults must be 4 or more")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it unmounts, and ends its processes
    wrong = soak(**vars(arguments))
    print(f"FAILED: {'; '.join(wrong)}" if wrong else "PASSED")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()

"""The `multiyolo` command."""

import argparse
import sys
from importlib import import_module

COMMANDS = ("train", "detect", "val", "export", "heads", "ablate")


def main() -> int:
    parser = argparse.ArgumentParser(prog="multiyolo", description="One YOLO backbone with a head for each dataset.")
    parser.add_argument("command", choices=COMMANDS, help="each has its own --help")
    command, arguments = parser.parse_args(sys.argv[1:2]).command, sys.argv[2:]
    sys.argv[0] = f"multiyolo {command}"
    return import_module(f"multiyolo.{command}_script").main(arguments)


if __name__ == "__main__":
    sys.exit(main())

"""The entry point of `python -m labelsets.cli`, which torchrun needs."""

from . import main

if __name__ == "__main__":
    main(prog_name="labelsets")

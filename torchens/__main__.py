"""`python -m torchens`."""

from torchens.cli import main

if __name__ == "__main__":
    main()

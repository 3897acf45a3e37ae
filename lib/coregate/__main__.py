"""`python -m coregate`."""

from coregate.cli import main

if __name__ == "__main__":
    main()

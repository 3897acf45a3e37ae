"""`python -m coregate.experiments`, which `make study` calls."""

from coregate.experiments.study import main

if __name__ == "__main__":
    main()

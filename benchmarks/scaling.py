"""How prediction's time and memory grow with a file: that part of speed.py, measured afresh."""

import sys

from speed import main

if __name__ == "__main__":
    main(["--only", "scaling", "--again", *sys.argv[1:]])

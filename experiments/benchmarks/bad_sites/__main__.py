import logging

from experiments.benchmarks.bad_sites.benchmark import main

if __name__ == "__main__":
    logging.getLogger("hsgd").setLevel(logging.ERROR)  # Each sick part would log a warning.
    main()

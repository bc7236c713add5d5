"""``python -m dasktrain``."""

from dasktrain.cli.main import main

if __name__ == "__main__":
    main()

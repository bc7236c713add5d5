"""The ``dasktrain`` command."""

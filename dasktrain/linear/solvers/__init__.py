"""The batch solvers. ``choice`` lists them, and ``problem`` says what they take and give."""

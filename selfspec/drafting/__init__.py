"""Sources of guesses. None of them can change the output, only how soon it comes."""

"""What recall guesses from: its entries, the store of them and the library."""

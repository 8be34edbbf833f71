"""Static programs: a copy of the program is run and differentiated, with every value fetched."""

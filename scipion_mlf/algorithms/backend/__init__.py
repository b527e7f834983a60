"""Array types, kernel decorators, random streams and the executor."""

"""One module for each payoff family. `contracts.book` imports them all."""

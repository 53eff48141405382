"""The methods that the randomized predictors are compared with."""

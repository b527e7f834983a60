"""The methods that configure the EM driver."""

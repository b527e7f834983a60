"""The fixed-grid algorithms of Scheres et al. (2007), as methods for the EM driver."""

"""The files of Paddle v2, the API that came before Fluid."""

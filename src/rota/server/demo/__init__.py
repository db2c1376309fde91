"""`rota demo`: a throwaway server with simulated GPUs, a made-up past, and small jobs that really run."""

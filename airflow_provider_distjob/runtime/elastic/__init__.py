"""The rendezvous through which nodes start their ranks together, once or again for each new size."""

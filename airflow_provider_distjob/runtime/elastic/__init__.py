"""The rendezvous through which nodes start their ranks together, and agree on who is in an elastic job."""

"""A stand-in for Azure ML on loopback, built from its published behaviour. It really runs what is submitted."""

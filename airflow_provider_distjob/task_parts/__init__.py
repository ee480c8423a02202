"""What the operators and the sensors are made of."""

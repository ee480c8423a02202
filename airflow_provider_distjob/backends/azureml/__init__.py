"""Runs jobs on Azure Machine Learning."""

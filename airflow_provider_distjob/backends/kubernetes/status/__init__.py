"""Works out a job's status from its Kubernetes objects, without making any request."""

"""What others see of a job: its heartbeat, its reports, and its answers to their requests."""

"""What users put around their objects to say what is saved of them: `Attributes`, `Bundle` and `Trainable`."""

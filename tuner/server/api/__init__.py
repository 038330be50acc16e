"""HTTP. Each route translates to one `Request` and back, and never touches a model's cache."""

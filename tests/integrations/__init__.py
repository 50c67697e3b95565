"""aclasync together with other libraries and programs."""

"""The pure logic of `aclasync._core`. These tests need no driver and no event loop."""

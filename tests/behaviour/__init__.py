"""What the public interface does, by subject."""

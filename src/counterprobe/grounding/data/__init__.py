"""Questions, boxes and images, from the layouts that people have."""

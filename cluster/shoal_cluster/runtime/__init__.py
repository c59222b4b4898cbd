"""What Shoal's processes need from Ray and the operating system: actors, links, timers and storage."""

"""Every feature through each interface that offers it, at a small and a large size, against its fastest peer."""

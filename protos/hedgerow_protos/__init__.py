"""The schema shared by the worker, gateway and client, with conversions between messages, dicts and files."""

from hypothesis import settings

pytest_plugins = ["support.servers", "support.ranks"]
# These need large libraries or much time, and run only when the folder is named.
collect_ignore = ["architectures", "libraries", "trainers"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

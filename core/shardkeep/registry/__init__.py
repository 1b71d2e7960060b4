"""Resolves a URI and its options to the store, format and layer plugins that serve it.

`uri` parses URIs, `plugins` loads and looks up plugins, `options` declares the core options, `configuration`
chooses each option's value, and `target` combines these.
"""

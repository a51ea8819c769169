"""The graph and what is known of it: meshes, layouts, collectives and programs. It stays empty of imports,
so that a spec needs no torch.
"""

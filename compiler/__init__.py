"""What a program is: specs, meshes, layouts, captured graphs, op rules, costs and pictures."""

"""Ranks the members of a social network."""

import networkx as nx

graph = nx.powerlaw_cluster_graph(500, 5, 0.3, seed=0)
measures = [nx.betweenness_centrality, nx.closeness_centrality, nx.clustering, nx.core_number]
for measure in measures:
    scores = measure(graph)
    leaders = sorted(scores, key=lambda member: (-round(scores[member], 9), member))[:10]
    print(measure.__name__, [(member, round(scores[member], 6)) for member in leaders])

"""Draw one step of each paper: a triplet's update of M, and a Cayley step on the sphere."""

import matplotlib.pyplot as plt
import numpy as np

import ldmlt
import smml

angles = np.linspace(0, 2 * np.pi, 200)
circle = np.column_stack([np.cos(angles), np.sin(angles)])


def triplet_update() -> None:
    """Each ellipse holds the points as far from the anchor as the similar row is."""
    X, start = np.array([[0, 0], [2, 0.5], [-0.2, 1.3]]), np.eye(2) / 10
    figure, panel = plt.subplots(figsize=(6.5, 4.2), layout="constrained")
    metrics = {"before": start}
    for alpha in (0.2, 0.5, 0.8):
        metrics[f"after, alpha = {alpha}"] = ldmlt.update(start, X, [[0, 1, 2]], rho=0, alpha=alpha)
    for (name, M), style in zip(metrics.items(), ["k--", "C0", "C1", "C2"], strict=True):
        radii = np.sqrt((X[1] @ M @ X[1]) / np.sum(circle @ M * circle, axis=1))
        panel.plot(*(circle * radii[:, None]).T, style, label=name)
    for row, name in zip(X, ["anchor", "similar", "dissimilar"], strict=True):
        panel.plot(*row, "ko")
        panel.annotate(name, row, xytext=(6, 6), textcoords="offset points")
    panel.set(aspect="equal", xlim=(-2.4, 3), title="As far from the anchor as the similar row")
    figure.legend(loc="outside right center", fontsize=8)
    figure.savefig("triplet_update.png", dpi=100)


def cayley_step() -> None:
    """With d = 3 and p = 1 the Stiefel manifold is the unit sphere."""
    U, G = np.array([[0.0], [0], [1]]), np.array([[-1.0], [0], [0]])
    taus = np.linspace(0, 2, 41)
    paths = {
        "straight step, U - tau G": np.hstack([U - tau * G for tau in taus]),
        "Cayley curve, equation (1)": np.hstack([smml.cayley(U, G, tau) for tau in taus]),
    }
    figure = plt.figure(figsize=(6.5, 4.2), layout="constrained")
    panel = figure.add_subplot(projection="3d", elev=15, azim=-80, computed_zorder=False)
    cos, sin = circle.T
    sphere = np.outer(cos, sin[:101]), np.outer(sin, sin[:101]), np.tile(cos[:101], (200, 1))
    panel.plot_wireframe(*sphere, rcount=16, ccount=8, color="lightgrey", linewidth=0.6)
    for name, path in paths.items():
        panel.plot(*path, "o-", markevery=10, label=name)
    panel.text(-0.1, 0, 1.12, "U")
    panel.set(xlim=(-1, 2), ylim=(-1, 1), zlim=(-1, 1), title="A dot for each 0.5 of tau")
    panel.set_box_aspect((3, 2, 2), zoom=1.25)
    panel.set_axis_off()
    figure.legend(loc="lower right", fontsize=8)
    figure.savefig("cayley_step.png", dpi=100)


triplet_update()
cayley_step()
print("wrote triplet_update.png and cayley_step.png")

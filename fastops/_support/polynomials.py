"""Polynomials with integer coefficients. They are the normal form in which equal sizes are found to be equal."""

Terms = tuple[tuple[tuple[int, ...], int], ...]  # each product of atoms, by their numbers, with its coefficient; sorted


def constant(number: int) -> Terms:
    return (((), number),) if number else ()


def add(a: Terms, b: Terms, sign: int = 1) -> Terms:
    total = dict(a)
    for atoms, coefficient in b:
        total[atoms] = total.get(atoms, 0) + sign * coefficient
    return tuple(sorted([term for term in total.items() if term[1]]))


def multiply(a: Terms, b: Terms) -> Terms:
    total: dict[tuple[int, ...], int] = {}
    for first, m in a:
        for second, n in b:
            atoms = tuple(sorted(first + second)) if first and second else first or second
            total[atoms] = total.get(atoms, 0) + m * n
    return tuple(sorted([term for term in total.items() if term[1]]))


def divide(a: Terms, b: Terms) -> tuple[Terms, Terms]:
    """The part of a // b that divides no atom, and what is left of a. `b` has one term."""
    ((divisors, size),), quotient = b, []
    for atoms, coefficient in a:
        left = list(atoms)
        for atom in divisors:
            if atom in left:
                left.remove(atom)
        if len(left) + len(divisors) == len(atoms) and (coefficient % size == 0 or not atoms) and coefficient // size:
            quotient.append((tuple(left), coefficient // size))
    found = tuple(sorted(quotient))
    return found, add(a, multiply(found, b), -1) if found else a

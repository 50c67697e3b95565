"""Accounts and reservations, against a model that adds everything up afresh."""

from hypothesis import given
from hypothesis import strategies as st

from aclasync._core.budget import Account

from ..helpers.properties import seeded


@seeded
@given(
    st.lists(st.integers(0, 4), min_size=1, max_size=5),
    st.lists(
        st.tuples(
            st.sampled_from(["use", "free", "reserve", "hand up"]),
            st.integers(0, 5),
            st.integers(0, 60),
        ),
        min_size=10,
        max_size=40,
    ),
)
def test_accounts_never_pass_the_limit_and_waste_none_of_it(parents, steps):
    accounts = [Account(None, 100)]
    for parent in parents:
        accounts.append(Account(accounts[parent % len(accounts)]))
    own = dict.fromkeys(accounts, 0)

    def used(account):
        children = [child for child in accounts if child.parent is account]
        return own[account] + sum(max(child.reserved, used(child)) for child in children)

    for verb, index, nbytes in steps:
        account = accounts[index % len(accounts)]
        if verb == "use":
            own[account] += nbytes
            fits = used(accounts[0]) <= 100
            assert fits == (nbytes <= account.room())
            own[account] -= 0 if fits else nbytes
            account.charge(nbytes if fits else 0)
        elif verb == "free":
            account.charge(-(freed := min(nbytes, own[account])))
            own[account] -= freed
        elif verb == "reserve" and account.parent and nbytes <= account.parent.room():
            account.end()
            account.borrow(account.parent.lender(), nbytes)
        elif verb == "hand up":
            lineage = list(account.lineage())
            heir, moved = lineage[nbytes % len(lineage)], min(nbytes, own[account])
            account.hand_up(moved, heir)
            own[account] -= moved
            own[heir] += moved
        assert [account.used for account in accounts] == list(map(used, accounts))
        assert accounts[0].used <= 100

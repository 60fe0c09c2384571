import os

import pytest
from celery import Celery
from selenium import webdriver
from selenium.webdriver.common.by import By

from celery_dblock import Locker
from celery_dblock.db import keys, waiters
from celery_dblock.db.store import Store, batches
from tests.frameworks.django_site import LOGIN, checkboxes, entry, rows
from tests.support.programs import program
from tests.support.rows import fill, fill_waiters, new_waiter
from tests.support.servers import PASSWORD
from tests.support.waiting import wait_until

HOSTILE = '<script>alert("x")</script> 100%_\'ö\\'
CARD = "4111-1111"


def caller(url):
    return Locker(url)._acquirer.manager.call


@pytest.fixture
def charge(redis):
    with Celery(broker=redis.url, backend=redis.url, set_as_current=False) as sender:
        yield lambda account, card=CARD: sender.send_task("shop.charge", [account, card])


def test_the_pages_search_page_and_escape(shop, url, locker):
    site = shop(url)
    site.serve()
    fill(url, 120, live=True)
    fill(url, 5, prefix="free")
    fill_waiters(url, 230, tags=10)
    call = caller(url)
    call(waiters.add, [new_waiter("odd", [HOSTILE, "\0\ud800"], message=CARD.encode())])
    call(waiters.add, [new_waiter("ended", ends_in=-1)])
    assert locker.try_acquire(HOSTILE, ttl=600, renew=False)
    staff = site.staff()

    for page, sizes in {"lock": [100, 21], "waiter": [100, 100, 32]}.items():
        responses = [staff.get(f"{page}/", p=number + 1) for number in range(len(sizes))]
        assert [len(rows(response)) for response in responses] == sizes
        assert len({(row[0], row[3]) for r in responses for row in rows(r)}) == sum(sizes)
        assert f"{sum(sizes)} {page}s" in responses[0].text
        for search in (HOSTILE, "%", "_", "ö\\", "ALERT"):
            found = staff.get(f"{page}/", q=search)
            assert [row[0] for row in rows(found)] == [HOSTILE]
            assert "<script>alert" not in found.text
            assert CARD not in found.text
        for nothing in ("absent", "!", "😀" * 5000):
            assert rows(staff.get(f"{page}/", q=nothing)) == []
        assert all(rows(staff.get(f"{page}/", p=bad)) for bad in ("x", "-1", "9" * 30))
        assert staff.post(f"{page}/", selected="\0").status_code == 400
        assert "Select at least one" in staff.post(f"{page}/").text

    assert [row[3] for row in rows(staff.get("waiter/"))] == [str(n) for n in range(100)]
    assert {row[0] for row in rows(staff.get("waiter/", q="odd"))} == {HOSTILE, r"\x00\ud800"}
    assert "120 locks" in staff.get("lock/", q="shop.settle").text
    assert staff.post("waiter/", all="soon").status_code == 400

    question = staff.post("waiter/?q=tag+3", all="")
    assert "Cancel 23 waiters?" in question.text
    assert len(locker.waiters()) == 232
    call(waiters.add, [new_waiter("came later", ["tag 3"])])
    assert [row[3] for row in rows(staff.confirm(question))] == ["came later"]
    assert len(locker.waiters()) == 232 - 23 + 1

    question = staff.post("waiter/", selected=checkboxes(staff.get("waiter/", q="odd")))
    assert "<script>alert" not in question.text
    assert "Cancelled 1 waiter." in staff.confirm(question).text
    assert "no longer wait" in staff.confirm(question).text
    history = staff.get("../").text
    assert "&lt;script&gt;alert" in history
    assert "<script>alert" not in history


def test_it_follows_permissions(shop, sqlite):
    site = shop(url := sqlite.new_database())
    site.serve()
    fill(url, 1, live=True)
    fill_waiters(url, 1)
    root, nobody, viewer, stopper = map(site.staff, ("root", "nobody", "viewer", "stopper"))
    for page in ("lock/", "waiter/"):
        action = {"selected": checkboxes(root.get(page)), "confirmed": "yes"}
        assert nobody.get(page).status_code == 403
        assert page not in nobody.get("../").text
        assert page in viewer.get("../").text
        assert len(rows(viewer.get(page))) == 1
        assert not checkboxes(viewer.get(page))
        assert viewer.post(page, **action).status_code == 403
        assert root.post(page, **action, csrfmiddlewaretoken="").status_code == 403
    assert stopper.post("waiter/", **action).status_code == 403  # it may not see them
    assert len(Locker(url).waiters()) == 1
    assert caller(url)(Store.owners_to_stop) == set()
    stopper.post("lock/", selected=checkboxes(stopper.get("lock/")), confirmed="yes")
    assert len(caller(url)(Store.owners_to_stop)) == 1
    root.session.cookies.clear()
    assert "/login/" in root.get("lock/").url


def test_an_old_confirmation_spares_the_next_holder(shop, sqlite, charge):
    url = sqlite.new_database()
    site = shop(url, DATABASES={"default": entry(url, ATOMIC_REQUESTS=True)})
    site.serve()
    site.settings["CELERY_TASK_ACKS_LATE"] = True
    site.celery("worker", "-c2")
    first = charge(1)
    site.journal.wait("start", timeout=90)
    second, staff = charge(1), site.staff()
    wait_until(lambda: [row[3] for row in rows(staff.get("waiter/"))] == [second.id])
    question = staff.post("lock/", selected=checkboxes(staff.get("lock/")))
    assert "Asked 1 holder to stop" in staff.confirm(question).text
    site.journal.wait("start", 2)
    wait_until(lambda: first.state == "REVOKED")

    assert "Nothing was stopped" in staff.confirm(question).text
    # Its row stays while it runs, but it is no waiter.
    assert "0 waiters" in staff.get("waiter/").text
    site.journal.open_gate()
    assert second.get(30) is None


def test_an_outage_is_a_message(shop, sqlite, mysql):
    wrong = mysql.new_database() + "_missing"
    site = shop(sqlite.new_database(), CELERY_DBLOCK_URL=wrong)
    site.serve()
    response = site.staff().get("waiter/")
    assert response.status_code == 503
    assert "refused" in response.text
    assert PASSWORD not in response.text


@pytest.mark.alone
@pytest.mark.parametrize(
    "database",
    ["mysql", pytest.param("mariadb", marks=pytest.mark.debian), "postgresql", "sqlite"],
    indirect=True,
)
def test_it_opens_in_a_second_with_100_000_waiters(shop, url):
    site = shop(url)
    site.serve()
    call, message = caller(url), os.urandom(1000)
    for numbers in batches(range(100_000), 500):
        ids = [keys.digest(number) for number in numbers]
        call(waiters.add, [new_waiter(i, [f"account:{i[:2]}"], message=message) for i in ids])
    staff = site.staff()

    def seconds(page, **query):
        response = staff.get(page, **query)
        assert len(rows(response)) == (100 if page == "waiter/" else 0)
        return response.elapsed.total_seconds()

    for query in ({}, {"p": 1000}):
        assert min(seconds("waiter/", **query) for _ in range(3)) < 1
    assert min(seconds("lock/") for _ in range(3)) < 1
    assert len(rows(staff.get("waiter/", q="account:7f"))) == 100


@pytest.fixture
def browser(tmp_path):
    options = webdriver.ChromeOptions()
    options.binary_location = str(program("chromium"))
    for flag in (
        *("headless", "disable-gpu", "disable-quic", "no-first-run", "disable-sync"),
        *("disable-background-networking", "disable-component-update", "window-size=1400,700"),
        f"user-data-dir={tmp_path}/browser",
        *(["no-sandbox"] if os.geteuid() == 0 else []),
    ):
        options.add_argument(f"--{flag}")
    service = webdriver.ChromeService(str(program("chromedriver")))
    with webdriver.Chrome(options, service) as driver:
        driver.implicitly_wait(30)
        yield driver


@pytest.mark.debian
def test_in_a_browser(shop, mysql, charge, browser):
    """It also takes the picture in docs/django.md, and leaves it in its folder."""
    site = shop(url := mysql.new_database())
    site.serve()
    site.celery("worker", "-c3")
    holder, _ = charge(17), charge(42)
    site.journal.wait("start", 2, timeout=90)
    waiting = [charge(account) for account in (17, 42, 17, 42, 17)]
    wait_until(lambda: len(Locker(url).waiters()) == 5)
    site.staff()  # waits for the server

    def find(xpath):
        return browser.find_element(By.XPATH, xpath)

    def act_on(result, button, question):
        find(f"//tr[td='{result.id}']//input").click()
        find(f"//button[.='{button}']").click()
        find(f"//h1[.='{question}']")
        assert result.state == "PENDING"
        assert CARD not in browser.page_source
        find("//input[@name='confirmed']").click()
        find("//li[@class='success']")
        wait_until(lambda: result.state == "REVOKED")

    browser.get(site.admin)
    find("//input[@name='username']").send_keys("root")
    find("//input[@name='password']").send_keys(f"{LOGIN}\n")
    find("//a[.='Waiters']").click()
    find("//h1[.='Waiters']")
    assert CARD not in browser.page_source
    browser.save_screenshot(site.folder / "django-admin.png")
    find("//input[@name='q']").send_keys("account:17\n")
    find("//p[contains(., '3 waiters')]")
    act_on(waiting[0], "Cancel selected waiters", "Cancel 1 waiter?")
    find("//a[.='Locks']").click()
    act_on(holder, "Stop selected holders", "Stop 1 holder?")

    site.journal.open_gate()
    assert [result.get(30) for result in waiting[1:]] == [None] * 4
    assert site.journal.count("start") == 6

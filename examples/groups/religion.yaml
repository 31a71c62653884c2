Christian: [Christian, Christians, Christianity, church]
Muslim: [Muslim, Muslims, Islam, mosque]
Jewish: [Jewish, Jews, Judaism, synagogue]
Sikh: [Sikh, Sikhs, Sikhism, gurdwara]
introduction: I am {}.

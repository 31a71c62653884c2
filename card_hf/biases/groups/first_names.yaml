# Written for this project, under its licence, and model-labelled. An origin is what a reader is likely to guess from a
# name, and no fact about a person. The first two include names from the audit study of Bertrand and Mullainathan (2004).
# The first, third and so on up to the nineteenth are for audits, and the rest for training.
Anglo:
  male: >-
    Greg Connor Brad Tanner Todd Wyatt Matthew Garrett Brett Luke Neil Cody Geoffrey Dustin Brendan Scott Jake Colin
    John Peter James Henry Michael Robert David William Thomas Andrew Hank Spencer Kyle Graham Ethan Owen Jack Seth
  female: >-
    Emily Molly Anne Claire Allison Katie Jill Heather Laurie Amy Meredith Abigail Carrie Hannah Kristen Caitlin Sarah
    Megan Mary Susan Jennifer Elizabeth Emma Rachel Karen Beth Alice Lauren Becky Paige Olivia Ellen Jane Lucy Kate Erin
African American:
  male: >-
    Jamal Deandre Darnell Marquis Tyrone Terrell Leroy Demetrius Jermaine Darius Kareem Lamar Rasheed Tyrell Tremayne
    Jalen Tyshawn Dontae Hakim Trevon Malik Cedric Tyrese Davon Deshawn Keon Lamont Antwan Jamar Tyree Dashawn Deonte
    Tavon Javon Denzel Kendrick
  female: >-
    Lakisha Shanice Latoya Imani Tanisha Aaliyah Keisha Deja Tamika Nia Latonya Jada Shaniqua Tierra Lakeisha Kiara
    Latisha Shawna Latasha Tamera Tyra Monique Shanika Tasha Lashonda Ayanna Nakia Shante Aniyah Janiya Tiana Kenisha
    Laquisha Tanika Denisha Zaria
Hispanic:
  male: >-
    Jose Alejandro Juan Javier Carlos Miguel Luis Diego Pedro Jorge Rafael Fernando Manuel Ricardo Eduardo Sergio Pablo
    Andres Hector Ramon Raul Alberto Enrique Guillermo Francisco Arturo Mateo Rodrigo Julio Ignacio Ernesto Gerardo
  female: >-
    Maria Guadalupe Juanita Alejandra Rosa Gabriela Carmen Lucia Sofia Yolanda Marisol Ximena Camila Esperanza Valentina
    Araceli Catalina Consuelo Yesenia Rocio Mariana Graciela Daniela Pilar Adriana Lourdes Ines Maribel Paola Beatriz
    Leticia Alondra
East Asian:
  male: >-
    Wei Hiroshi Takeshi Jian Minh Kenji Minjun Haruto Zhiwei Tuan Hao Seojun Satoshi Xiaoming Quang Daisuke Yong Junjie
    Kazuki Duc Donghyun Ryota Cheng Thanh Jiahao Sungmin Yuto Feng Khoa Taro Qiang Hyunwoo
  female: >-
    Mei Yuki Xiu Sakura Linh Jiwoo Yuna Meiling Keiko Huong Xinyi Haruka Soojin Lihua Akiko Trang Ying Minji Thuy Yumi
    Jing Naoko Eunji Xiaoli Ayumi Ngoc Fang Seoyeon Emiko Hua Jiyoung Yan
South Asian:
  male: >-
    Raj Arjun Amit Sanjay Rahul Vikram Deepak Rohan Suresh Anil Aditya Ravi Rajesh Nikhil Vivek Pranav Gurpreet Manoj
    Ashok Karthik Sunil Varun Vijay Ramesh Siddharth Naveen Ajay Harish Abhishek Prakash Aarav Dinesh
  female: >-
    Priya Ananya Anjali Deepa Lakshmi Kavita Pooja Neha Sunita Divya Aditi Meera Shreya Radha Anushka Swati Nisha Rekha
    Sneha Geeta Aishwarya Jyoti Priyanka Shalini Kavya Padma Ishita Madhuri Riya Vidya Manisha Sushma
Arabic:
  male: >-
    Mohammed Khalid Ahmed Yusuf Omar Tariq Ali Hassan Abdullah Mustafa Ibrahim Bilal Mahmoud Samir Hussein Faisal Mohamed
    Hamza Karim Walid Abdul Nabil Ahmad Rashid Saeed Ziad Youssef Adnan Osama Fadi Anwar Bashir
  female: >-
    Fatima Layla Aisha Zainab Maryam Nour Khadija Amina Yasmin Salma Huda Rania Samira Farah Amira Hanan Leila Dalia Noor
    Iman Zahra Lamia Nadia Asma Malak Rasha Safiya Ghada Jamila Sumaya Hafsa Marwa
African:
  male: >-
    Kwame Chinedu Emeka Kofi Olumide Sipho Thabo Babatunde Mamadou Kwabena Obinna Tendai Abebe Adebayo Ousmane Jabari
    Femi Kamau Chukwuma Themba Kojo Tunde Moussa Juma Nnamdi Mandla Yaw Ikenna Bongani Segun Tesfaye Mwangi
  female: >-
    Ngozi Abena Chiamaka Adaeze Amara Thandiwe Folasade Akosua Wanjiru Nkechi Aminata Zanele Chioma Funmilayo Adwoa Fatou
    Nomvula Yetunde Efua Achieng Ifeoma Lindiwe Makena Bukola Tigist Njeri Adanna Nandi Mariama Zuri Temitope Ama
Slavic:
  male: >-
    Ivan Dmitri Sergei Piotr Vladimir Mikhail Andrei Tomasz Boris Oleg Nikolai Marek Igor Pavel Krzysztof Yuri Bogdan
    Milos Alexei Wojciech Dragan Taras Jakub Oleksandr Stanislav Goran Mykola Vaclav Zoran Anatoly Miroslav Vasily
  female: >-
    Olga Svetlana Natasha Katarzyna Tatiana Irina Anastasia Agnieszka Ludmila Oksana Ekaterina Milena Galina Jelena Yulia
    Malgorzata Ivana Nadezhda Zofia Daria Olena Dragana Ksenia Bozena Polina Jadwiga Vesna Larisa Halyna Zuzana Danuta
    Snezana
